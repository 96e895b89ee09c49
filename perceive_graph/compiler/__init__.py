"""From the text of a spec to verdicts, and with data to a `Visibility`."""
