"""Replaces secrets in bytes, whether they come whole or in chunks."""

import base64
import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

_OPENING_BYTES = 6
_LEAST_OF_A_CUT = 8
_ENOUGH_OF_A_CUT = 16
"""A shorter start may be one that all keys of a service share, unless it is half of the value."""
_MAX_SEARCH_BYTES = 1 << 30
"""A bound on the automaton, which takes only what it needs."""
_CUT = re.compile(r"[\r\n]|\.\.\.|…|\Z".encode())

Match = tuple[int, int, int]
"""Which pattern, its start and its end."""


class Masker:
    def __init__(self, values: Mapping[bytes, bytes], whole: Collection[bytes] = ()) -> None:
        """`values` maps each secret to its placeholder.

        The start of one in `whole` is left alone, or a command could guess it letter by letter.
        """
        self._for_starts = self
        if whole:
            self._for_starts = Masker({each: values[each] for each in values.keys() - whole})
        self._secrets = sorted(filter(None, values))
        self._placeholders = [values[secret] for secret in self._secrets]
        self.longest = max(map(len, self._secrets), default=0)
        self._find = _finder(self._secrets)
        self._find_openings = _finder({secret[:_OPENING_BYTES] for secret in self._secrets})

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def mask(self, data: bytes, start: int = 0, end: int = sys.maxsize) -> bytes:
        """`data[start:end]`. A secret that reaches into it is replaced as a whole."""
        return self._replaced(data, self._matches(data), start, end)

    def mask_text(self, text: str) -> str:
        if not self:
            return text
        return self.mask(text.encode(errors="surrogatepass")).decode(errors="surrogatepass")

    def mask_start(self, data: bytes) -> bytes:
        """For data whose rest was cut off: an end that may begin a secret is left out."""
        return self.mask(data, 0, self._for_starts._unfinished(data))

    def mask_shortened(self, masked: bytes) -> bytes:
        """Replaces a secret's start where a line ends or dots follow, as after `cut` or `head`."""
        if self._for_starts is not self:
            return self._for_starts.mask_shortened(masked)
        pieces, done = [], 0
        for start in sorted(start for _, start, _ in self._find_cuts(masked)):
            cut = _CUT.search(masked, start, start + self.longest + 3)
            shown = masked[start : cut.start() if cut else start]
            index = bisect_right(self._secrets, shown)
            if start < done or index == len(self._secrets):
                continue
            secret = self._secrets[index]
            least = max(min(len(secret) // 2, _ENOUGH_OF_A_CUT), _LEAST_OF_A_CUT)
            if len(shown) >= least and secret.startswith(shown) and self._stands_alone(index):
                pieces += [masked[done:start], self._placeholders[index]]
                done = start + len(shown)
        return b"".join([*pieces, masked[done:]])

    @cached_property
    def _find_cuts(self) -> Callable[[bytes], list[Match]]:
        alone = filter(self._stands_alone, range(len(self._secrets)))
        return _finder({self._secrets[index][:_LEAST_OF_A_CUT] for index in alone})

    def _stands_alone(self, index: int) -> bool:
        """Whether it starts with the value, and not with a name that its placeholder keeps."""
        return self._secrets[index][:2] != self._placeholders[index][:2]

    def stream(self) -> "MaskedStream":
        return MaskedStream(self)

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """What no further byte can change, masked, and the rest as it is."""
        end, matches = self._for_starts._unfinished(data), self._matches(data)
        for _, start, stop in reversed(matches):
            if start < end < stop:
                end = start
        return self._replaced(data, matches, 0, end), data[end:]

    def _matches(self, data: bytes) -> list[Match]:
        """In order, without those that lie inside another."""
        outer: list[Match] = []
        for match in sorted(self._find(data), key=lambda match: (match[1], -match[2])):
            if not outer or match[2] > outer[-1][2]:
                outer.append(match)
        return outer

    def _replaced(self, data: bytes, matches: list[Match], done: int, end: int) -> bytes:
        pieces = []
        for index, start, stop in matches:
            if stop > done and start < end:
                pieces += [data[done:start], self._placeholders[index]]
                done = stop
        return b"".join([*pieces, data[done:end]])

    def _unfinished(self, data: bytes) -> int:
        """Where the longest end of `data` starts that more bytes could make a secret."""
        last = data[max(len(data) - self.longest, 0) :]
        starts = {start for _, start, _ in self._find_openings(last)}
        for start in sorted(starts.union(range(len(last))[-_OPENING_BYTES:])):
            after = bisect_right(self._secrets, rest := last[start:])
            if after < len(self._secrets) and self._secrets[after].startswith(rest):
                return len(data) - len(rest)
        return len(data)


class MaskedStream:
    """Holds back only what may turn out to be a secret. `masker` may be swapped on the way."""

    def __init__(self, masker: Masker) -> None:
        self.masker = masker
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        if not self.masker:
            return chunk
        ready, self._held = self.masker.split(self._held + chunk)
        return ready

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self.masker.mask(held)


def _finder(patterns: Iterable[bytes]) -> Callable[[bytes], list[Match]]:
    """Finds the longest pattern at each place where one starts."""
    if not (numbers := {pattern: number for number, pattern in enumerate(patterns)}):
        return lambda data: []
    import re2  # Unlike `re`, it takes no longer for many alternatives than for one.

    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.longest_match, options.max_mem, options.log_errors = True, _MAX_SEARCH_BYTES, False
    search = re2.compile(b"|".join(map(re2.escape, numbers)), options).search

    def find(data: bytes) -> list[Match]:
        matches, start = [], -1
        # From the next byte on, since of two secrets that overlap neither may leave its rest.
        while found := search(data, start + 1):
            start, end = found.span()
            matches.append((numbers[data[start:end]], start, end))
        return matches

    return find


def in_base64(secret: bytes) -> list[bytes]:
    """The letters that the secret alone decides, at each of its three places in a group.

    An HTTP login, as `curl -v` prints it, is the password in base64 behind a name of any length.
    """
    return [
        encode(bytes(before) + secret)[skipped : (before + len(secret)) * 4 // 3]
        for before, skipped in enumerate((0, 2, 3))
        for encode in (base64.b64encode, base64.urlsafe_b64encode)
    ]
