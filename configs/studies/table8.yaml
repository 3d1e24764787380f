# Table 8 of the paper: several targets at once.
grid:
  base: [cifar10, gtsrb]
  attack_target: [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3, 4]]
  defense_type: [none, filterfl, filterfl_paper]
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 20, model_width: 8, frequency_of_the_test: 2}
  grid: {random_seed: 0, base: cifar10}
