"""Trained draft heads: one block that guesses the model's next token from its hidden states."""

from samesay.model.heads.eagle import Eagle3
from samesay.model.heads.head import Head
from samesay.model.heads.multi_token import MultiToken

__all__ = ["Eagle3", "Head", "MultiToken"]
