"""Reads what a run has stored, and judges it. Nothing here needs torch, a model or a live run.

steps = eval_files(run)                                      # stored_samples.py: {step: path}
before, after = read_eval(steps[0]), read_eval(steps[20])    # each a list of StoredSample
pairing = pair([before], [after])                            # pairing.py: the prompts that both have
pairing.difference()                                         # intervals.py: .a, .b, .difference, .low, .high
pairing.difference(lambda sample: sample.length)             # the same for any number of a sample
"""
