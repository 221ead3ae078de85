"""An OpenAI-compatible front that acts on kvtier's tickets. docs/admission.md describes it."""
