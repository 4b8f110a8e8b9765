//! Runs the stand-in until it is killed.

use std::process::ExitCode;

use asb_standin::{Config, Ports, Rights, StandIn};

fn main() -> ExitCode {
    let Some(config) = parse_config(&std::env::args().skip(1).collect::<Vec<_>>()) else {
        eprintln!("usage: asb-standin IPV4_ADDRESS AMQP_PORT HTTP_PORT   (0 selects a free port)");
        return ExitCode::from(2);
    };
    let Ports { amqp, http } = config.ports;
    match StandIn::start(config) {
        Ok(server) => {
            println!("ready at {}", server.connection_string(Rights::MANAGE));
            loop {
                std::thread::park();
            }
        }
        Err(error) => {
            eprintln!("cannot listen on ports {amqp} and {http}: {error}");
            ExitCode::FAILURE
        }
    }
}

fn parse_config(arguments: &[String]) -> Option<Config> {
    let [address, amqp, http] = arguments else { return None };
    let ports = Ports { amqp: amqp.parse().ok()?, http: http.parse().ok()? };
    Some(Config { address: address.parse().ok()?, ports, ..Config::default() })
}
