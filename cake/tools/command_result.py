"""What the model reads of a command or a job: its masked output, then notes in brackets."""

from collections.abc import Sequence

from cake.config.settings import Limits
from cake.core.sandbox.interface import Finished
from cake.core.secrets.mask import Masker
from cake.tools.outputs import OutputStore


def outcome(done: Finished, timeout: float | None) -> str:
    if done.timed_out:
        return f"timed out after {timeout:g} s"
    killed = f", killed at the {done.limit} limit" if done.limit else ""
    return f"exit {done.exit_code}{killed}"


def result_text(
    done: Finished,
    notes: Sequence[str],
    masker: Masker,
    outputs: OutputStore,
    limits: Limits,
    *,
    is_cut: bool,
) -> str:
    """`is_cut` says that the output may end in the middle of a secret."""
    cap, room = limits.bash_read_cap, limits.bash_output_max_bytes
    if cap is not None and done.size > cap:
        is_cut = True
        if done.exit_code and not (done.timed_out or done.limit):
            killed = f"Killed: the output passed [limits] bash_read_cap ({cap:,} bytes)."
            notes = [*notes[:-1], killed, notes[-1]]
    footer = "\n".join(f"[{note}]" for note in notes)
    if room is not None:
        room -= len(footer.encode(errors="replace")) + 1
    start, end, size = _masked(done, masker, is_cut)
    text = outputs.fit_stream(start, end, size, room) if size else ""
    return text + ("\n" if text and not text.endswith("\n") else "") + footer


def _masked(done: Finished, masker: Masker, is_cut: bool) -> tuple[bytes, bytes, int]:
    """The start, the end and the size of the output, without half a value where it was cut."""
    if not masker:
        return done.output, done.tail, done.size
    lost = max(done.size - len(done.output) - len(done.tail), 0)
    if lost:
        start = masker.mask_start(done.output)
        unsure = masker.longest if is_cut else 0
        end = masker.mask(done.tail, masker.longest, len(done.tail) - unsure)
    else:
        start, end = (masker.mask_start if is_cut else masker.mask)(done.output + done.tail), b""
    start, end = masker.mask_shortened(start), masker.mask_shortened(end)
    return start, end, len(start) + lost + len(end)
