"""The prompts from which a model writes its own calibration text. Changing them needs a new `VERSION`."""

from typing import NamedTuple

VERSION = 1


class Prompt(NamedTuple):
    """The start of a document; or if it `is_chat`, a user's message."""

    text: str
    is_chat: bool = False


_PROSE = (
    "The siege began in the spring of 1643, when",
    "She had not been back to the harbour since the funeral, and",
    "The marsh warbler is a small migratory bird that",
    "LISBON, 14 March - Officials said on Tuesday that",
    "Abstract. We study the effect of",
    "The band's third studio album was released in 1994. Critics",
    "Theorem 2. Let $f$ be a continuous function on $[a, b]$. Then",
    "Margaret Okafor (born 2 June 1951) is a",
    "ok so I finally tried it last weekend and honestly",
    "The film was shot over eleven weeks in",
    "7.1 Termination. Either party may end this Agreement if",
    "In the second half of the season, the club",
    "Patients who present with chest pain should",
    "The town lies on the east bank of the river, 40 km",
    '"You knew," he said. "All this time, you',
    "Revenue for the third quarter rose 4.2% to",
)
_CODE = (
    "import os\nimport re\nimport sys\n\n\nclass",
    "#include <stdio.h>\n#include <stdlib.h>\n\nstatic int",
    "import React, { useState } from 'react';\n\nexport",
    '"""Reads and checks configuration files.\n\nThis module',
    "package com.example.store;\n\nimport java.util.*;\n\n/**",
    "#!/bin/bash\nset -e\n\n# Back up",
    "    def _update(self, key, value=None):\n        # if the",
    "use std::collections::HashMap;\n\npub struct",
    "CREATE TABLE orders (\n    id",
    "import numpy as np\n\n\ndef",
    '{\n  "name": "',
    "## Installation\n\nTo build the library from source, run:\n\n```",
)
_CHAT = (
    "Explain how vaccines work, as you would to a curious teenager.",
    "Write a Python function that merges overlapping intervals, with tests.",
    "A train covers 210 km in 2.5 hours. How long does it need for 378 km? Show each step.",
    "Draft a polite email to my landlord about a broken heater.",
    "Compare renting and buying a home, in a table, and then advise me.",
    "Tell me a short story about a lighthouse keeper who is afraid of the dark.",
    "My web server returns 502 errors under load. How do I find the cause?",
    "Translate into French and German, and explain the grammar: I would have come if you had asked.",
)
_LANGUAGES = (
    "La ciudad fue fundada en el siglo XVI por",
    "人工智能的发展可以追溯到",
    "Die Bundesregierung hat am Mittwoch beschlossen,",
    "Il était presque minuit lorsque",
    "История города начинается",
    "日本の四季は、それぞれ",
    "تعد اللغة العربية من",
    "भारत एक विशाल देश है, जहाँ",
)
_KINDS = {
    "prose": [Prompt(text) for text in _PROSE],
    "code": [Prompt(text) for text in _CODE],
    "chat": [Prompt(text, is_chat=True) for text in _CHAT],
    "languages": [Prompt(text) for text in _LANGUAGES],
}
_TURNS = "prose", "code", "chat", "prose", "languages", "code", "prose", "chat"


def varied(count: int) -> list[Prompt]:
    """So many prompts. The kinds take turns, so that a few are varied too, and each starts over when it runs out."""
    kinds = [_TURNS[number % len(_TURNS)] for number in range(count)]
    return [_KINDS[kind][kinds[:number].count(kind) % len(_KINDS[kind])] for number, kind in enumerate(kinds)]
