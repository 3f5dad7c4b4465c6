"""The files that git or cake would run or obey: one set of rules, its monitor, and repairs."""
