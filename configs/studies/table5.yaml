# Table 5 of the paper: FilterFL on CIFAR-10, by clients a round.
base: cifar10
grid:
  client_num_per_round: [5, 10, 50, 100]
  partition_alpha: [{partition_method: homo}, 1.0, 0.5, 0.1]
  defense_type: [filterfl, filterfl_paper]
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 20, model_width: 8, frequency_of_the_test: 2}
  grid: {random_seed: 0, client_num_per_round: [5, 10, 50], partition_alpha: 0.5}
