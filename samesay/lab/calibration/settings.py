"""The settings of GPTQ."""

import dataclasses

from samesay import checks
from samesay.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gptq:
    """GPTQ's settings.

    Attributes:
        text: Calibration text, of the kind that the model will see. Without it, the model writes its own.
        window: Tokens in each piece of the text.
        windows: The most pieces to use. They are spread evenly over the text.
        damping: More makes the result follow the calibration text less closely.
        act_order: Rounds the inputs with the most energy first.
        correct_drift: Solves each matrix towards the unquantised model's activations, so that it makes up for some of
            the errors before it. That takes twice the time and memory.
        int8_share: The most weights to hold in int8, as a share of those that would be int4. It goes to the down
            projections of the last and the first blocks.
        seed: Decides the text that the model writes. By default 0.
    """

    text: str | None = dataclasses.field(default=None, repr=False)
    window: int = 512
    windows: int = 64
    damping: float = 0.1
    act_order: bool = True
    correct_drift: bool = True
    int8_share: float = 0.025
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str | None):
            raise InputError(f"text must be a string, but is {self.text!r:.80}")
        if self.text is not None and self.seed is not None:
            raise InputError("seed is for text that the model writes itself, but calibration text is given")
        checked = {
            "window": checks.integer("window", self.window, 2),
            "windows": checks.integer("windows", self.windows, 1),
            "damping": checks.real("damping", self.damping, "above 0", lambda x: x > 0),
            "act_order": checks.flag("act_order", self.act_order),
            "correct_drift": checks.flag("correct_drift", self.correct_drift),
            "int8_share": checks.real("int8_share", self.int8_share, "from 0 to 1", lambda x: 0 <= x <= 1),
            "seed": None if self.seed is None else checks.integer("seed", self.seed, 0, 2**64 - 1),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
