"""From a finding to a fix: probes, gradients, fixes and reduction all rerun the evaluator."""
