"""Turns `samesay.load`'s arguments for drafting into what an engine takes."""

import os
from typing import Any, TypeGuard

from samesay.errors import InputError
from samesay.model import Pretrained
from samesay.model.checkpoints import loading
from samesay.model.files.folder import Files
from samesay.quant.rounding import check_format
from samesay.serving.speculative.drafters import Drafter, Lookup


def check_draft(draft: Any, draft_quant: str | None, draft_tokens: int | None) -> None:
    """Checks the arguments before the wait for a model."""
    if not isinstance(draft, str | os.PathLike | Pretrained | None):
        raise InputError(f'draft must be "ngram", a hub name, a folder or a loaded model, but is {draft!r:.80}')
    if draft_tokens is not None and draft is None:
        raise InputError("draft_tokens does nothing without a draft")
    if draft_quant is not None:
        if not _is_name(draft):
            raise InputError("draft_quant does nothing without a draft model to load")
        check_format(draft_quant)
    if _is_name(draft):
        Files(draft, None)


def load_draft(draft: Any, draft_quant: str | None, target: Pretrained) -> Pretrained | Drafter | None:
    """A model is loaded as the target was, unless it comes quantised."""
    if not _is_name(draft):
        return Lookup() if draft == "ngram" else draft
    model, quant = target.model, draft_quant or (None if loading.Source(Files(draft, None)).recipe else target.quant)
    mesh, invariant, context = model.mesh, model.kernels.invariant, model.config.context
    return loading.open_model(
        draft, dtype=model.dtype, quant=quant, mesh=mesh, invariant=invariant, max_context=context, capped=True
    )


def check_fit(draft: Pretrained, target: Pretrained) -> None:
    if (piece := target.tokenizer.difference(draft.tokenizer)) is not None:
        raise InputError(f"the draft model has another tokenizer than the model: they differ on {piece!r}")
    if draft.model.mesh != target.model.mesh:
        raise InputError("the draft model must be on the model's mesh")


def _is_name(draft: Any) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(draft, str | os.PathLike) and draft != "ngram"
