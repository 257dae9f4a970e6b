"""samesay as a backend of other tools. Each module needs the extra of its own name."""
