# Table 13 of the paper: Algorithm 1's threshold ρ.
base: cifar10
settings: {defense_type: filterfl_paper}
grid:
  filterfl_paper_rho: [0.2, 0.3, 0.4, 0.5, 0.6, 0.7]
  partition_alpha: [{partition_method: homo}, 1.0, 0.5, 0.1]
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 20, model_width: 8, frequency_of_the_test: 2}
  grid: {random_seed: 0, partition_alpha: 0.5}
