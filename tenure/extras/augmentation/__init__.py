"""Value augmentation of 3D volumes, in the workers or deferred to the device."""
