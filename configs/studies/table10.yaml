# Table 10 of the paper: FilterFL with larger models.
grid:
  base: [cifar10, cifar100, gtsrb, tiny_imagenet]
  model: [resnet18, resnet34, vgg16]
  partition_alpha: [{partition_method: homo}, 1.0, 0.5, 0.1]
  defense_type: [filterfl, filterfl_paper]
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 20, model_width: 8, frequency_of_the_test: 2}
  grid: {random_seed: 0, base: cifar10, partition_alpha: 0.5}
