//! Durations in .NET's XML format. Its maximum has more days than date libraries allow.

use crate::clock::{DAY, MAX_MILLIS, MINUTE, Millis, SECOND};

const HOUR: Millis = 60 * MINUTE;

pub fn parse(text: &str) -> Option<Millis> {
    let text = text.strip_prefix('P').filter(|rest| !rest.is_empty() && !rest.ends_with('T'))?;
    let (date, time) = text.split_once('T').unwrap_or((text, ""));
    let date = sum_components(date, [('Y', 365 * DAY), ('M', 30 * DAY), ('D', DAY)])?;
    let total = date + sum_components(time, [('H', HOUR), ('M', MINUTE), ('S', SECOND)])?;
    (total < (MAX_MILLIS + 1) as f64).then_some(total as Millis)
}

fn sum_components(mut text: &str, units: [(char, Millis); 3]) -> Option<f64> {
    let mut total = 0.0;
    for (letter, unit) in units {
        let Some((number, rest)) = text.split_once(letter) else { continue };
        if !number.bytes().all(|byte| byte.is_ascii_digit() || (byte == b'.' && letter == 'S')) {
            return None;
        }
        total += (number.parse::<f64>().ok()? * unit as f64 + 0.001).floor();
        text = rest;
    }
    text.is_empty().then_some(total)
}

pub fn format(millis: Millis) -> String {
    if millis == MAX_MILLIS {
        return "P10675199DT2H48M5.4775807S".to_owned();
    }
    let part = |amount: f64, unit| if amount > 0.0 { format!("{amount}{unit}") } else { "".into() };
    let time = part((millis % DAY / HOUR) as f64, 'H')
        + &part((millis % HOUR / MINUTE) as f64, 'M')
        + &part((millis % MINUTE) as f64 / 1000.0, 'S');
    format!("P{}{}{time}", part((millis / DAY) as f64, 'D'), if time.is_empty() { "" } else { "T" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_round_trip() {
        let mut random = fastrand::Rng::with_seed(1);
        let durations = std::iter::repeat_with(|| random.i64(1..40 * DAY)).take(1000);
        for millis in durations.chain([SECOND, MINUTE, DAY, MAX_MILLIS]) {
            assert_eq!(parse(&format(millis)), Some(millis), "{}", format(millis));
        }
    }

    #[test]
    fn invalid_durations_are_rejected() {
        for text in ["", "P", "PT", "60", "PT1", "PT-1S", "PT1S1M", "P1.5D", "P10675200D"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
