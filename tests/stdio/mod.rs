mod bystanders;
mod launches;
mod protocol;
mod runtimes;
mod splice;
