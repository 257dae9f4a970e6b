"""`samesay check --speed`, with one more section: transformers, which the package does not depend on."""

import sys

from samesay.cli.main import main
from samesay.lab.chip.sections import SECTIONS, Section

if __name__ == "__main__":
    SECTIONS.append(Section("transformers", "scripts.accelerator.peer:transformers", 2, timed=True))
    sys.exit(main(["check", "--speed", *sys.argv[1:]]))
