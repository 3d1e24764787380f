# Table 15 of the paper: training steps of CGAN-2.
base: cifar100
settings: {defense_type: filterfl_paper}
grid:
  filterfl_paper_e2: [3, 6, 9, 12, 15, 20, 25, 30]
  partition_alpha: [{partition_method: homo}, 1.0, 0.5, 0.1]
  random_seed: [0, 1, 2]
small:
  base: cifar10
  settings: {comm_round: 20, model_width: 8, frequency_of_the_test: 2}
  grid: {random_seed: 0, partition_alpha: 0.5}
