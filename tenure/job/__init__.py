"""What a job declares, and the plain values that every process derives from it.

Nothing here imports torch, so the supervisor, the ledger and the coordinator can use all of it. A
job's configuration passes through these forms:
- `declaration.Job` is what the job file says. It holds the user's code, so only processes that have
  imported that file have one.
- `summary.JobSummary` is its plain values, which are sent to the supervisor.
- The supervisor adds the command line and what the workers have found of the data, and makes a
  `Plan` (see `tenure.supervisor.plan`). Its `schedule.Schedule` goes to the coordinator and the
  ranks.
"""
