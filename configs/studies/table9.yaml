# Table 9 of the paper: low poison rates.
grid:
  base: [cifar10, gtsrb]
  attack_poison_rate: [0.05, 0.1, 0.2, 0.3]
  defense_type: [none, filterfl, filterfl_paper]
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 20, model_width: 8, frequency_of_the_test: 2}
  grid: {random_seed: 0, base: cifar10}
