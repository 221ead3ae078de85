"""Workers and a daemon under random faults, with every byte and every history checked.

Each worker has two threads, which share 48 sessions of six small models with all the others. The
tiers are tiny, so KV keeps moving between them. The first half of a run has every fault, and each
new daemon draws its settings. The second half has one daemon, and every other worker is never
killed, so that a leak has time to show. Leaks are judged only in a run of 20 minutes, and one of
under 1 MiB a minute would not show. A seed fixes the draws but not the timing.

A run fails on a wrong byte, a lost history, an error that no fault explains, a hang, a crash or a
traceback, a leak, damage beyond what was dealt, or a tier, transport or fault that was never
tested. A tmpfs and SIGKILL lose no written page, so this is no test of a power cut.
"""
