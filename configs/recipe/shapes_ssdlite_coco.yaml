# @package _global_
# Its anchors keep their shares of the input, since at their 64 px and more they fit no shape.
model:
  anchors:
    scales: [26, 45, 64, 83, 102, 122, 128]
    reference_size: 128
