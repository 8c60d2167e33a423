"""The Hydra configs, shipped as `fusedet.configs`.

`${auto:448}` is 448, unless a run chooses the value from its data or from the run that it
fine-tunes. Any value that replaces the mark is kept.
"""

from omegaconf import OmegaConf

OmegaConf.register_new_resolver("auto", lambda usual: usual, replace=True)
