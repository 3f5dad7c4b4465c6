"""What a server says of its models: which it offers, and how Ollama would sample one."""

import re
from difflib import get_close_matches

from cake.providers.endpoint import Endpoint
from cake.providers.history import Json
from cake.providers.window import listed
from cake.text import one_line

MAX_OFFERED = 15
_OLLAMA_DEFAULTS = {"temperature": 0.8, "top_p": 0.9}


async def advise_on_model(endpoint: Endpoint, wanted: str) -> str:
    """For a model that the server does not know. A long list keeps the most similar names."""
    entries = listed(await endpoint.look_up(f"{endpoint.base_path}/models"), "data")
    names = {entry["id"][:100] for entry in entries if isinstance(entry.get("id"), str)} - {wanted}
    advice = "set `model` in a [[models]] entry, which `cake init --guided` can write"
    if not names:
        return f"Check the name, and {advice}"
    shown = ", ".join(get_close_matches(wanted, names, MAX_OFFERED, cutoff=0))
    more = f" and {len(names) - MAX_OFFERED:,} more" if len(names) > MAX_OFFERED else ""
    return f"The server offers {one_line(endpoint.redact(shown))}{more}. To use one, {advice}"


async def ollama_sampling(endpoint: Endpoint, name: str) -> Json:
    """The Modelfile's values. Ollama's /v1 takes 1 for each that a request leaves out."""
    root = endpoint.root_path
    shown = None
    if await endpoint.look_up(f"{root}/api/ps") is not None:  # A proxy may pass on /v1 alone.
        shown = await endpoint.look_up(f"{root}/api/show", question={"model": name})
    written = str(shown.get("parameters")) if isinstance(shown, dict) else ""
    found = re.findall(r"(?m)^(temperature|top_p)\s+(\d(?:\.\d+)?)\s*$", written)
    return _OLLAMA_DEFAULTS | {key: float(value) for key, value in found}
