# Every defense that can be replayed, against every image trigger and against honest clients who differ.
# Honest training is recorded once for each data set, from a trained model; only the attackers train anew.
base: mnist
settings:
  comm_round: 40
  frequency_of_the_test: 40
  attack_malicious_fraction: 0.2
  attack_poison_rate: 0.3
  attack_pool_data: false
  attack_anneal: false
  attack_floor: false
  learning_rate: 0.01
grid:
  dataset:
    - dataset: mnist
      pretrain: &central
        attack_type: none
        defense_type: none
        client_num_in_total: 1
        client_num_per_round: 1
        comm_round: 1
        epochs: 1
        learning_rate: 0.02
    - dataset: cifar10
      model: resnet8
      model_width: 8
      pretrain: {<<: *central, comm_round: 5, learning_rate: 0.08, lr_decay: 0.55}
  attacker:
    - {attack_epochs: 6, attack_learning_rate: 0.005}  # the paper's
    - {attack_epochs: 2, attack_learning_rate: 0.01}  # quiet: the honest epochs and rate
  attack_type:
    - badnets
    - blended
    - reflect
    - sig
    - wanet
    - {attack_type: colour_filter, colour_filter_on_grey: true}
    - dba
    - clean_label
    - a3fl
    - f3ba
    - iba
    # The controls hold no backdoor, so whatever a defense rejects is a false alarm.
    - {attack_type: badnets, attack_poison_rate: 0}
    - {attack_type: none, feature_skew: 0.3}
    - {attack_type: none, epochs: [1, 5]}
    - {attack_type: none, client_dropout: 0.3}
replay:
  - filterfl
  - filterfl_paper
  - 3sigma
  - alignins
  - cclip
  - {defense_type: deepsight, deepsight_samples: 64}  # reduced budgets
  - {defense_type: fedredefense, fedredefense_first_iterations: 200, fedredefense_iterations: 200}
  - flame
  - {defense_type: fldetector, fldetector_cold_start: 0, fldetector_window: 3}  # the run is short
  - fltrust
  - foolsgold
  - krum
  - multi_metrics
  - multikrum
  - norm_diff_clipping
  - weak_dp
  # These give no scores and reject nobody.
  - geo_median
  - median
  - rlr
  - slsgd
  - trimmed_mean
small:
  settings: {comm_round: 5}
  replay:
    - filterfl
    - 3sigma
    - alignins
    - flame
    - fltrust
    - foolsgold
    - multi_metrics
    - multikrum
    - norm_diff_clipping
