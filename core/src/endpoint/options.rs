//! Applies the options of a configuration file to the endpoints that the code declares.

use super::definition::EndpointDefinition;
use crate::{error::Error, options::EndpointOptions};

/// Applies the options that each endpoint was given, and then those that the bus has for it.
pub(crate) fn apply_endpoint_options(
    endpoints: &mut [EndpointDefinition],
    bus_options: Vec<(String, EndpointOptions)>,
) -> Result<(), Error> {
    for (name, options) in bus_options {
        let Some(endpoint) = endpoints.iter_mut().find(|endpoint| endpoint.name == name) else {
            let subject = format!("endpoint {name:?}, which this bus");
            return Err(build_unknown_name_error(
                &subject,
                endpoints.iter().map(|endpoint| &*endpoint.name),
            ));
        };
        endpoint.options.push(options);
    }
    for endpoint in endpoints {
        for options in std::mem::take(&mut endpoint.options) {
            apply_options(endpoint, options)?;
        }
    }
    Ok(())
}

fn apply_options(endpoint: &mut EndpointDefinition, options: EndpointOptions) -> Result<(), Error> {
    let EndpointOptions {
        concurrency,
        ordered,
        kill_switch,
        grace,
        retired,
        ignore,
        ignore_unknown,
        handlers,
    } = options;
    endpoint.concurrency = concurrency.unwrap_or(endpoint.concurrency);
    endpoint.ordered = ordered.or(endpoint.ordered);
    endpoint.kill_switch = kill_switch.or(endpoint.kill_switch);
    let policy = &mut endpoint.unknown_messages;
    policy.grace = grace.or(policy.grace);
    policy.retired.extend(retired);
    policy.ignored_types.extend(ignore);
    policy.ignore_all = ignore_unknown.unwrap_or(policy.ignore_all);
    for (name, overrides) in handlers {
        let Some(handler) =
            endpoint.handlers.iter_mut().find(|handler| handler.matches_name(&name))
        else {
            let subject = format!("handler {name:?}, which endpoint `{}`", endpoint.name);
            return Err(build_unknown_name_error(
                &subject,
                endpoint.handlers.iter().map(|handler| &*handler.name),
            ));
        };
        handler.policy.apply_overrides(overrides);
    }
    Ok(())
}

fn build_unknown_name_error<'a>(
    subject: &str,
    known_names: impl Iterator<Item = &'a str>,
) -> Error {
    let known_names: Vec<_> = known_names.collect();
    Error::Config(format!(
        "the options name the {subject} does not have; remove it, or name one of {known_names:?}"
    ))
}
