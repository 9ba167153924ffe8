"""One batch's way: sampling -> plan -> schedule -> fetch -> transport -> upload -> loader."""
