"""The attributes that draw random numbers: dropout and stochastic rounding."""

from typing import Literal

from tilewright.problems import values
from tilewright.problems.attributes import Attributes, Dropout
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.tensor import TensorSpec

_MOST_SEED = 2**53  # A default is kept as a float. An argument may be any int64.


def read_dropout(text: str) -> Dropout | None:
    share, seed, tag, offset, _ = values.fields(text, 5, "P[:SEED[:TAG[:OFFSET[:HOST_SCALARS]]]]")
    probability = values.real_or_runtime(share or "0")
    if probability == 0:
        return None
    if probability and not 0 < probability <= 1:
        raise InputError(f"a probability is from 0 to 1, not {share}")
    return Dropout(probability, _seed(seed), _seed(offset), tag or "any")


def dropout_inputs(attributes: Attributes) -> dict[str, TensorSpec]:
    if (dropout := attributes.dropout) is None:
        return {}
    return {
        "dropout_probability": TensorSpec.plain((1,), DType.F32, dropout.probability),
        "dropout_seed": TensorSpec.plain((1,), DType.S64, dropout.seed),
        "dropout_offset": TensorSpec.plain((1,), DType.S64, dropout.offset),
    }


def read_rounding(text: str) -> int | Literal["runtime"] | None:
    seed: int | Literal["runtime"] | None = None
    for entry in values.entries(text):
        argument, mode, given = values.fields(entry, 3, "ARG:MODE[:SEED]")
        if values.word(mode, ("environment", "stochastic")) == "stochastic":
            if argument != "dst":
                raise UnsupportedError(f"only dst is rounded stochastically, not {argument}")
            seed = values.RUNTIME if (number := _seed(given)) is None else number
    return seed


def options_of(attributes: Attributes) -> dict[str, str]:
    options = {}
    if dropout := attributes.dropout:
        share, seed, offset = map(
            values.real_text, (dropout.probability, dropout.seed, dropout.offset)
        )
        options["attr-dropout"] = f"{share}:{seed}:{dropout.tag}:{offset}"
    if attributes.rounding_seed is not None:
        options["attr-rounding-mode"] = f"dst:stochastic:{attributes.rounding_seed}"
    return options


def _seed(text: str) -> int | None:
    if text.lower() == values.RUNTIME:
        return None
    if (seed := values.integer(text or "0")) > _MOST_SEED:
        raise InputError(f"{text} is over 2^53; pass it as an argument of the call")
    return seed
