# Table 12 of the paper: Algorithm 1 with Step 2 switched off from some round.
base: cifar10
settings: {defense_type: filterfl_paper, partition_method: homo}
grid:
  filterfl_paper_step2_rounds: [0, 400, 800, 1200, 1600, 2000]
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 20, model_width: 8, frequency_of_the_test: 2}
  grid: {random_seed: 0, filterfl_paper_step2_rounds: [0, 4, 8, 12, 16, 20]}
