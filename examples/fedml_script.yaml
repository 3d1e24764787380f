common_args: {training_type: simulation, random_seed: 0}
comm_args: {backend: sp}
data_args: {dataset: my_digits}
model_args: {model: my_cnn}
train_args:
  federated_optimizer: FedAvg
  client_num_in_total: 10
  client_num_per_round: 10
  comm_round: 8
  epochs: 2
  batch_size: 16
  client_optimizer: sgd
  learning_rate: 0.05
validation_args: {frequency_of_the_test: 1}
device_args: {using_gpu: false}
tracking_args: {enable_wandb: false}
attack_args: {enable_attack: true, attack_type: badnets, attack_malicious_fraction: 0.2}
defense_args: {enable_defense: true, defense_type: filterfl}
