"""What cake did about one change to a control file."""

Repaired = str
