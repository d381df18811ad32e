"""The pattern matcher: write a pattern once, and it matches everywhere or says why not."""

from fxgraft.patterns.lowering import Lowering
from fxgraft.patterns.match import Match, Miss
from fxgraft.patterns.replacement import Replacement
from fxgraft.patterns.rules import PatternSet
from fxgraft.patterns.structural import Arg, CallFunction, KeywordArg, ListOf

__all__ = [
    "Arg",
    "CallFunction",
    "KeywordArg",
    "ListOf",
    "Lowering",
    "Match",
    "Miss",
    "PatternSet",
    "Replacement",
]
