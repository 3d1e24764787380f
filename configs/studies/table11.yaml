# Table 11 of the paper: Algorithm 1 with and without Step 2.
base: cifar10
grid:
  partition_alpha: [{partition_method: homo}, 1.0, 0.5, 0.1]
  defense_type:
    - none
    - {defense_type: filterfl_paper, filterfl_paper_step2_rounds: 2000}
    - {defense_type: filterfl_paper, filterfl_paper_step2_rounds: 0}
  random_seed: [0, 1, 2]
small:
  settings: {comm_round: 20, model_width: 8, frequency_of_the_test: 2}
  grid: {random_seed: 0}
