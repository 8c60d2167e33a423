# Your own labelled images. The other data sets start from this file.
kind: folder
root: null
format: auto # auto, coco, voc, yolo, cvat, label_studio, labelme or csv
# Where the splits are guessed wrongly: each one's folder of images, and its label file or folder.
train: { images: null, labels: null }
val: { images: null, labels: null }
test: { images: null, labels: null }
unlabelled: null # a folder of images without labels, which the teacher labels
merge: null # {animal: [cat, dog]} makes one class of several
classes: null # [cat, dog] keeps only these
strict: false # stop at a label that cannot be used, instead of skipping it
val_fraction: 0.2 # of the training images, if there is no validation split

image_size: ${auto:300} # a number or [height, width]
resize: ${auto:stretch} # stretch or letterbox
tile: null # true trains on tiles of large images; null leaves it to the model's recipe
tile_size: null # a tile's pixels in the image; null is image_size, and so the full resolution
pixel_range: null # [black, white] for images of over 8 bits, or per_image; null measures it
bands: null # [3, 2, 1] takes these bands as red, green and blue, and [4] one as grey
batch_size: 8 # per device; auto finds one that fits the GPU
workers: auto
cache_gb: 2.0 # decoded images are kept if they fit in this, on each machine
decode: auto # where training decodes JPEG files: device, workers, or auto (a GPU, if uncached)

augment:
  mosaic: 0.0 # mosaic, crop, zoom_out and the flips are probabilities
  balance: 0.0 # from 0 to 1: how strongly a mosaic prefers images with rare classes
  crop: 1.0
  min_crop_side: 0.3
  zoom_out: 0.2
  max_zoom_out: 2.0
  patch: 1.0 # train on this share of image_size's sides, with objects at their size
  scale: [1.0, 1.0] # the range of a random magnification
  max_aspect: 1.0 # the largest random change of the aspect ratio
  whole_objects: false # move each patch or mosaic tile so that it cuts few objects
  plain_share: 0.0 # of the epochs, at the end: no mosaic, patch, scale or max_aspect
  flip: ${auto:0.5}
  vertical_flip: 0.0
  rotate: 0.0 # the largest angle either way, in degrees
  brightness: 0.125
  contrast: 0.5
  saturation: 0.5
  hue: ${auto:0.05}
