from cake.tui.chooser import SessionPicker as SessionPicker  # moved
