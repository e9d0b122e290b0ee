//! Fuzz targets for what gdb prints and what the user types at the console.

use rankrun_fuzz::run;

use super::command::Reader;
use super::mi::{self, Decoder, Record};

#[test]
fn gdb_mi() {
    let samples = [
        "4^done,stack=[frame={level=\"0\",args=[]},frame={level=\"1\",func=\"operator\\\"\\\" _m\"}],more={}\n(gdb) \n",
        "*stopped,reason=\"breakpoint-hit\",frame={addr=\"0x10\",line=\"7\"},threads=[\"1\",\"2\"]\n=thread-exited\n",
        "~\"6\\t\\303\\251\\n\"\n&\"warning\\e\"\n^error,msg=\"No symbol\"\ntext from a shell\n",
    ];
    run(samples, |input| {
        let (mut decoder, whole) = (Decoder::default(), Decoder::default().feed(input.bytes));
        assert_eq!(whole, input.pieces().flat_map(|piece| decoder.feed(piece)).collect::<Vec<_>>());
        let echoed = Decoder::default().feed(format!("~{}\n", mi::quoted(&input.text())).as_bytes());
        assert_eq!(echoed, [Record::Text(input.text().replace('\0', ""))]);
        whole
    });
}

#[test]
fn console_commands() {
    let samples =
        ["ranks! 0,4-7\nranks 1:0-3\nwait 1.5\nc &\nbt\nb f if x\n", "commands 1\nif x\npython\npass\nend\nend\nend\n"];
    run(samples, |input| {
        let mut reader = Reader::default();
        input.text().lines().map(|line| reader.push(line)).collect::<Vec<_>>()
    });
}
