"""This package runs actors: processes that talk only in messages. It knows nothing of training.

- `descriptors` and `channel` carry pickles and file descriptors over a pipe. On top of them `link`
  has tell and ask for code that may block, and `port` has them for a supervisor's event loop.
- `actor`, `startup`, `template` and `heartbeat` run inside an actor's process.
- `spawner` and `child` start, watch and reap processes for a supervisor.
- `restart` decides on restarts, and `keep_alive` is the one loop that carries them out.
- `tree` and `ref` are the public `Supervisor` and `Ref`, which are built from all of the above.
"""
