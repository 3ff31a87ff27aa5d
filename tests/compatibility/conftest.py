collect_ignore = ["saved_repros"]  # Their tests are meant to fail.
