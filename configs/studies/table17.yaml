# Table 17 of the paper: the seconds that each defense adds to a round. Run it with --jobs 1.
grid:
  base: [cifar10, cifar100]
  defense_type:
    [none, krum, median, rlr, trimmed_mean, weak_dp, flame, fltrust, filterfl, filterfl_paper]
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 5, model_width: 8, frequency_of_the_test: 2}
  grid: {random_seed: 0, base: cifar10}
