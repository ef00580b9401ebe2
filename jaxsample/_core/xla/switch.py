"""The one switch for every rewrite of users' functions."""

import os

# Read once, as programs that were compiled under one setting are kept.
MAY_REWRITE = os.environ.get("JAXSAMPLE_REWRITE") != "0"
