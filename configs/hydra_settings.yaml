# fusedet makes the run folder and the log itself, once it knows that the run can start.
defaults:
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
  callbacks:
    launcher_check:
      _target_: fusedet.config.command_line.LauncherCheck
