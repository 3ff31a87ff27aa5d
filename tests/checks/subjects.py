"""Small models, and assertions about the one finding that a faulty pass must get."""

import torch

import workbench as wb

X = torch.linspace(-2, 2, 12).view(3, 4)


def only_finding(model, args, *passes, **options):
    lowering = wb.debug(model, args, passes, **options)
    assert len(lowering.findings) == 1, lowering
    assert wb.debug(model, args, passes, reuse=False, **options).findings == lowering.findings
    return lowering.findings[0]


def check(finding, kind, op, *phrases):
    assert (finding.kind, finding.severity) == (kind, "error"), finding
    assert op in finding.op, finding
    for phrase in phrases:
        assert phrase in finding.cause, finding


def chain(x):
    return (x.sin().tanh() + x.cos()).exp()


def merge(x):
    return x.sin().t().contiguous().view(2, 6).view(12).tanh()
