"""From a harm to its birth, its cause and advice; and the audit."""
