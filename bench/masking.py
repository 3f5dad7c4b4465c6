"""Measures how fast output is masked, and fails below 100 MB/s.

Run it from the top of the repository: python -m bench.masking
"""

import base64
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from cake.core.masking.secrets import ProjectSecrets
from cake.core.masking.values import secrets_in

GOAL_MB_PER_SECOND = 100
OUTPUT_BYTES = 64_000_000
CHUNK_BYTES = 64 << 10
COUNTS = (10, 50, 500)


def dotenv(count, chance):
    """`count` tokens, a database URL and a private key of the size that RSA 2048 has."""
    lines = [f"S{n}_KEY={base64.b64encode(chance.randbytes(30)).decode()}" for n in range(count)]
    body = base64.encodebytes(chance.randbytes(1200)).decode()
    lines.append(f"DATABASE_URL=postgres://app:{chance.randbytes(10).hex()}@localhost/app")
    lines.append(f'SIGNING_KEY="-----BEGIN PRIVATE KEY-----\n{body}-----END PRIVATE KEY-----"')
    return "\n".join(lines).encode()


def outputs(data, chance):
    source = b"".join(path.read_bytes() for path in sorted(Path("cake").rglob("*.py")))
    token = data.split(b"\n")[0]
    return {
        "source code": source,
        "base64": base64.encodebytes(chance.randbytes(1 << 20)),
        "a secret each kB": source[:1000] + token + b"\n",
    }


def speed(masker, sample):
    output = (sample * (OUTPUT_BYTES // len(sample) + 1))[:OUTPUT_BYTES]
    stream, started = masker.stream(), time.process_time()
    for at in range(0, len(output), CHUNK_BYTES):
        stream.feed(output[at : at + CHUNK_BYTES])
    stream.flush()
    return OUTPUT_BYTES / 1e6 / (time.process_time() - started)


def main():
    chance, speeds = random.Random(0), []
    for count in COUNTS:
        data, secrets = dotenv(count, chance), ProjectSecrets()
        secrets.learn({".env": secrets_in(".env", data)}, data)
        for name, sample in outputs(data, chance).items():
            speeds.append(max(speed(secrets.masker, sample) for _ in range(2)))
            print(f"{count:4} tokens, {name:17} {speeds[-1]:6.0f} MB/s")
    return min(speeds) < GOAL_MB_PER_SECOND


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CAKE_DATA_DIR"]:
        sys.exit(main())
