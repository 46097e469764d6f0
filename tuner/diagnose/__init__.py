"""Why a call is slow: the facts of a case, and one small rule for each cause."""
