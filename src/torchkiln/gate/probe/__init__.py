"""Collects facts inside an image, on that image's Python (3.7 or later), with only the standard library.

It collects facts and judges nothing: `torchkiln.gate.checks` does that, and `checks.facts` says what each fact means.
Its modules import each other relatively, because they travel as a zip file without the rest of torchkiln.
"""

MARK = "TORCHKILN_FACTS"
