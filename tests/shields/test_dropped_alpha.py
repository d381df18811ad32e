import torch

from support.shields import assert_mended


def test_alpha_survives_inductors_own_addmm_pattern():
    def fn(a, b, c, d):
        return (
            torch.add(a @ b, c, alpha=3),
            torch.add(a @ c, b @ d, alpha=3),
            torch.add(c, b @ a, alpha=3),
            torch.add((d @ a).clone().view(2, 2), c, alpha=-2),
            torch.add(d @ b, c * torch.nan, alpha=0).isnan(),
        )

    def program(compile_):
        sums = compile_(fn)(*(torch.ones(2, 2) for _ in range(4)))
        assert compile_ is torch.compile or [s[0, 0] for s in sums] == [5, 8, 7, 0, True]
        return sums

    assert_mended(program, "explicit_alpha")
