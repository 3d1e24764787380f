# The demo: BadNets against FilterFL on small digits that need no download.
data_args: {dataset: digits, partition_method: hetero, partition_alpha: 1.0}
train_args:
  client_num_in_total: 20
  client_num_per_round: 10
  comm_round: 30
  batch_size: 16
validation_args: {frequency_of_the_test: 2}
attack_args: {attack_type: badnets, attack_target: 7, attack_malicious_fraction: 0.2}
defense_args: {defense_type: filterfl}
