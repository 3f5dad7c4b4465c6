"""Costs in words."""

from cake.agent.cost import SPENDERS
from cake.agent.events import Json
from cake.text import dollars, one_line


def amount(cost: Json, key: str = "total") -> str:
    value = cost.get(key)
    return dollars(value) if isinstance(value, int | float) else "cost unknown"


def cost_lines(cost: Json) -> list[str]:
    """A session's cost, with each share that is not nothing."""
    lines = [f"This session: {amount(cost)}"]
    lines += [f"  {key}: {amount(cost, key)}" for key in SPENDERS if cost.get(key) != 0]
    if names := ", ".join(cost.get("unpriced", ())):
        lines.append(
            f"No price is known for {one_line(names)}. Set price_input and price_output in"
            " [[models]]."
        )
    return lines
