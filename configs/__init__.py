"""The Hydra configs, shipped as `fusedet.configs`."""
