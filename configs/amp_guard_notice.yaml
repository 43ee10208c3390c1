# @package _global_
# Every guard preset brings this. It warns if the app never builds the guard.
hydra:
  callbacks:
    amp_guard:
      _target_: amp_guard._hydra.UnusedGuardNotice
