"""One module for each form of check, and the verdicts that they give."""
