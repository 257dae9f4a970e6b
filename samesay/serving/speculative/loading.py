"""Turns `samesay.load`'s arguments for drafting into what an engine takes."""

import dataclasses
import os
from typing import Any

import numpy as np

from samesay import checks
from samesay.errors import InputError
from samesay.model import Pretrained
from samesay.model.checkpoints import heads, loading
from samesay.model.files.folder import Files
from samesay.model.heads import Eagle3, Head
from samesay.model.shortlists import shortlisted
from samesay.quant.rounding import check_format
from samesay.serving.speculative.drafter import Drafter
from samesay.serving.speculative.lookup import Lookup

Draft = Pretrained | Head | Drafter
_NGRAM, _MULTI_TOKEN = "ngram", "mtp"


@dataclasses.dataclass(frozen=True)
class Drafting:
    """The arguments, which are checked before the wait for a model."""

    draft: Any
    quant: str | None
    tokens: int | None
    vocabulary: int | None

    def __post_init__(self) -> None:
        draft = self.draft
        if not isinstance(draft, str | os.PathLike | Pretrained | None):
            kinds = '"ngram", "mtp", a hub name, a folder or a loaded model'
            raise InputError(f"draft must be {kinds}, but is {draft!r:.80}")
        if draft in ("", f"{_MULTI_TOKEN}:"):
            raise InputError(f"draft is {draft!r}, which lacks a model's name")
        if self.tokens is not None and draft is None:
            raise InputError("draft_tokens does nothing without a draft")
        if self.quant is not None:
            if isinstance(draft, Pretrained | None) or draft == _NGRAM:
                raise InputError("draft_quant does nothing without a draft model to load")
            check_format(self.quant)
        if self.vocabulary is not None:
            if draft in (None, _NGRAM):
                raise InputError("draft_vocabulary does nothing without a draft model")
            checks.integer("draft_vocabulary", self.vocabulary, 1)
        if (files := self._files()) and self.vocabulary and _is_eagle(files):
            raise InputError("an EAGLE-3 head has a vocabulary of its own; leave out draft_vocabulary")

    def load(self, target: Pretrained, name: str | os.PathLike[str], revision: str | None) -> Draft | None:
        """The drafter for a target of this name. It is loaded as the target was, unless it comes quantised."""
        if self.draft in (None, _NGRAM):
            return self.draft and Lookup()
        draft, files, model, quant = self.draft, self._files(), target.model, self.quant or target.quant
        if self._is_multi_token:
            draft = heads.load_multi_token(files or Files(name, revision), model, quant)
        elif files and _is_eagle(files):
            draft = heads.load_eagle(files, model, quant)
        elif files:
            draft = loading.open_model(
                draft,
                dtype=model.dtype,
                quant=self.quant if loading.Source(files).recipe else quant,
                mesh=model.mesh,
                invariant=model.kernels.invariant,
                max_context=model.config.context,
                capped=True,
            )
        own: Any = draft.model if isinstance(draft, Pretrained) else draft
        if self.vocabulary is None or self.vocabulary >= own.config.vocabulary:
            return draft
        tokens = np.union1d(
            np.arange(self.vocabulary), np.array([*target.end_tokens, *target.tokenizer.special_tokens], int)
        )
        own = shortlisted(own, tokens[tokens < own.config.vocabulary])
        return dataclasses.replace(draft, model=own) if isinstance(draft, Pretrained) else own

    @property
    def _is_multi_token(self) -> bool:
        return isinstance(self.draft, str) and self.draft.partition(":")[0] == _MULTI_TOKEN

    def _files(self) -> Files | None:
        if isinstance(self.draft, Pretrained | None) or self.draft in (_NGRAM, _MULTI_TOKEN):
            return None
        return Files(self.draft.partition(":")[2] if self._is_multi_token else self.draft, None)


def check_fit(draft: Pretrained, target: Pretrained) -> None:
    if (piece := target.tokenizer.difference(draft.tokenizer)) is not None:
        raise InputError(f"the draft model has another tokenizer than the model: they differ on {piece!r}")
    if draft.model.mesh != target.model.mesh:
        raise InputError("the draft model must be on the model's mesh")


def _is_eagle(files: Files) -> bool:
    return not files.gguf and Eagle3.describes(files.fields("config.json"))
